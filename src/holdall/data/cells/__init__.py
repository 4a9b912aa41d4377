"""What a column of Arrow cells means, however its file stored them.

A parser takes cells and a `Blame`. It gives a value for every cell, and blames those whose value is only a stand-in.
"""
