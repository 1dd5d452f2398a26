"""Runs the PTX that NVRTC makes of a kernel on the host, through the driver double.

parser.py reads the text, forms.py lists the instructions that are known, and translator.py writes a kernel as the
tables of program.h. machine.cpp interprets those tables, so no kernel has to be compiled a second time as C++ code.

What ptxas makes of the PTX does not run. An approximate instruction gives the nearest float, where a GPU may be some
ulps off. Threads take turns only at barriers and shuffles, so a missing fence goes unnoticed.
"""
