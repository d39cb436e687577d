"""The three steps of `kernels` in Gluon, for half precision and a decay for each head.

TMA moves every tile, and fills with zeros what lies past a sequence's end or a head's last channel. The workspaces are
those of the Triton kernels, so either kind of kernel may follow the other.

The decay between two tokens is here the exponential of a difference of running sums. `decay.finite` keeps those within
8,192, so that costs at most what rounding to float16 does, and with ordinary gates a thousandth of that.
"""
