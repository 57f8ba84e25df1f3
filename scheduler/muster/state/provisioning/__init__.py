"""Asks an autoscaler for the nodes of waiting gangs, each gang as a whole."""
