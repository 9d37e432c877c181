"""The processes that the host starts for the user, beside ipykernel."""
