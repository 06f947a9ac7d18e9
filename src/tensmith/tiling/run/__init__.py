"""Runs a program tile by tile, inside a limit on its working memory."""
