"""Pipeline parallelism: schedules as data, their simulator, and the layers of each stage. Needs no torch."""
