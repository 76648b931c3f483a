"""Every metric and attribute, declared once. The reference pages are generated from here."""
