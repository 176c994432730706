//! Frames, cursors and credits.
