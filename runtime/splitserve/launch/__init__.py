"""Assembles servers, routers and the offline engine from their parts."""
