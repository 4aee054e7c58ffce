import trustme


def make_certificate(path, trust):
    """Write a key and a certificate for a public name to one file, and have `trust` accept it."""
    authority = trustme.CA()
    authority.issue_cert("opserve.example").private_key_and_cert_chain_pem.write_to_path(path)
    authority.configure_trust(trust)
    trust.check_hostname = False
