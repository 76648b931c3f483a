"""How a job's agents reach one verdict: each posts its node's state on a board, and one reads them all."""
