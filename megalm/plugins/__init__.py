"""Users' own Python: the classes that they subclass, and how their files are imported. Needs no torch."""
