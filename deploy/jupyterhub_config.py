"""Add this to the Hub's configuration, to run its users' kernels on a gateway. See docs/jupyterhub.md."""

c = get_config()  # noqa: F821

GATEWAY_URL = "https://kernels.example.com/warmcell"  # as the users' servers reach it
SERVICE = "warmcell"  # the gateway's `hub_service`
ACCESS = f"access:services!service={SERVICE}"

c.JupyterHub.services.append({"name": SERVICE})

# Each of these replaces the default role of its name, so it repeats that one's scopes.
c.JupyterHub.load_roles.extend(
    [
        {"name": "user", "scopes": ["self", ACCESS]},
        {"name": "server", "scopes": ["users:activity!user", "access:servers!server", ACCESS]},
    ]
)

c.Spawner.environment.update(
    {
        "JUPYTER_GATEWAY_URL": GATEWAY_URL,  # the same as --gateway-url
        "JUPYTER_GATEWAY_AUTH_TOKEN": lambda spawner: spawner.api_token,
    }
)
