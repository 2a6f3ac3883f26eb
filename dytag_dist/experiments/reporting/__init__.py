"""Tables, figures and pages, from the folders of runs, studies and comparisons."""
