"""The parts of benchmark/report.py, in the order in which it uses them.

runs       what a run is, and how the runs of several inputs merge
released   the flags and defaults of the released scripts
folders    reads run folders
export     reads and writes the CSV files
paper      the published constants: scales of scores, and Table 1
labels     names each method after its settings
methods    groups runs into methods, with one score for each seed
suites     groups tasks into suites, and applies the flags that choose methods
estimates  the statistics
comparison sets the methods of one suite side by side
figures    draws
plots      chooses the figures of a comparison
tables     formats its numbers as Markdown
page       puts the page together, and writes it
"""
