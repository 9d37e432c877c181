"""Many hosts. PostgreSQL says who holds each kernel, and a bucket has files that never change."""
