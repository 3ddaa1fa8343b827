"""Prints what a URL holds, under the strict X.509 checks that are the default from Python 3.13."""

import ssl
import sys
from urllib.request import urlopen

context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
print(urlopen(sys.argv[1], context=context).read().decode())
