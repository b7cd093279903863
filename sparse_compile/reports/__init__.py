"""What happened, and what it cost: `explain`, `compare` and their tables and page."""
