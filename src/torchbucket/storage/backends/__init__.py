"""The stores: buckets in each vendor's dialect, the Hub, web servers, fsspec and local folders."""
