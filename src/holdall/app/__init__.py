"""The jobs behind the commands: files in, files and figures out, and no printing.

Only training needs torch. It is imported once the files have passed their checks, so a mistake is reported at once.
"""
