"""The web server and its pages: results and slides -> a browser."""
