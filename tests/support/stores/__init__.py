"""Storage for the tests: a real S3 server, a proxy that breaks it, and a store that can be held up."""
