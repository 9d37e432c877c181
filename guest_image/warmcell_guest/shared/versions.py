"""The versions of ipykernel that can go into an image."""

ANY_IPYKERNEL = ">=7.4"  # earlier ones can leave a shell request stuck
TESTED_IPYKERNEL = ">=7.4,<7.5"  # unless the recipe has `stock_kernel`, we use its private names
