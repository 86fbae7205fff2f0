"""Lets Ray's autoscaler connect to the API server of a cluster that has an old CA.

Python 3.13 rejects certificates without the key identifier extensions, which the CAs of older
clusters lack. The certificate chain and the host name are still verified. Only the autoscaler's
container has this directory on its PYTHONPATH.
"""

import urllib3.util.ssl_

urllib3.util.ssl_.VERIFY_X509_STRICT = 0
