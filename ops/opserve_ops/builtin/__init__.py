"""The Python ops that opserve ships.

The fork server imports every module here. An op imports its optional package only when a worker uses it.
"""
