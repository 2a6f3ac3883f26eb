"""Users' files to datasets and queries.

A `Part` reads one file, and `staging` copies the chosen columns of all parts into DuckDB, which spills to
disk. `times` and `nodes` check them, `output` numbers and writes them, and `importer` runs those steps.
"""
