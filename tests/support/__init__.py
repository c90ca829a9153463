"""What the tests share: generated datasets, and ways to run the DAG on them."""
