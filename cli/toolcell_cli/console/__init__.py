"""The web console: pages made on the server from gRPC replies, with no script in them."""
