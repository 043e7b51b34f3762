"""One outline per result type: the blocks of its report in order, independent of the output format."""
