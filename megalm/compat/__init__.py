"""Other trainers' command lines, each a table onto megalm's flags."""
