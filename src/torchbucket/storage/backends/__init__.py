"""The stores: local folders, and buckets in the S3 and BOS dialects."""
