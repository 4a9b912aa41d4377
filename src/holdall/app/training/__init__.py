"""The training job. `job` leads through it; torch is imported once the data has passed its first checks."""
