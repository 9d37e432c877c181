"""The door for ZMQ clients: the provisioner, the launcher, and the bridge that both use."""
