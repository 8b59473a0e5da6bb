"""All that the front knows of Ray: the launcher, the Serve graph, routing and scaling."""
