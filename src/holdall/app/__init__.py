"""The jobs behind the commands: files in, files and figures out, and no printing.

A job imports torch only once its files have passed their checks, so a mistake is reported at once.
"""
