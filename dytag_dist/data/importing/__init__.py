"""Users' files to datasets and queries.

A `Part` reads one file; `staging` copies the chosen columns of all parts into DuckDB, which spills to disk;
`events` and `nodes` check them; `numbering` sorts and numbers them; `job` writes the result.
"""
