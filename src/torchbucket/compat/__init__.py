"""Stand-ins for the packages that torchbucket replaces, with their names and arguments.

Import `bostorchconnector`, `s3torchconnector`, `LMDataset`, `moxing`, `openi` or `c2net` from here,
or leave a script's imports as they are and start it with `torchbucket run`.
"""

from torchbucket.compat._redirect import redirect_variables as redirect_variables
