"""The values that everything else is made of: places, dtypes, layouts, storage and tensors."""
