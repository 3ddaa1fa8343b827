"""What the suites share: the lab, mock servers, fixtures and helpers. It holds no tests."""
