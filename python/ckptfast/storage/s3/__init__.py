"""S3 and stores that speak its protocol.

s3fs reads the options and finds the credentials. The requests are our own, because its files
publish a failed upload when closed, and its listings are cached.
"""
