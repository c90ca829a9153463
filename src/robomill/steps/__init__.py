"""One module for each rule, with a function `run(job)`."""
