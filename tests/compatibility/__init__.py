"""Tests that released behavior and public names still work.

Expected names are literals, so a rename fails these tests. A change that makes one of them fail needs a changelog entry
with the step that users must take.
"""
