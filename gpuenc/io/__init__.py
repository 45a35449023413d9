"""Files: pictures, data sets, models and vectors."""
