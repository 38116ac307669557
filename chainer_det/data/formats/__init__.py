"""Has one reader for each annotation format. `validation/` checks what they have read."""
