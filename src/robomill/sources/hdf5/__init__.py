"""Recordings in HDF5 files: robomimic, LIBERO, ALOHA and raw DROID."""
