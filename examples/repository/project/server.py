"""Puts a count into words: GET /3/box answers "3 boxes"."""

from http.server import BaseHTTPRequestHandler, HTTPServer

import inflection


def phrase(count, noun):
    return f"{count} {inflection.pluralize(noun) if count > 1 else noun}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, count, noun = self.path.split("/")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(phrase(int(count), noun).encode())


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
