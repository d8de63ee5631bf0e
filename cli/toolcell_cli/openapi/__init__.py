"""Turns an OpenAPI or Swagger document into tools, for `toolcell add openapi`."""
