//! Writing a backup image: an image with its own tree and one record, over the volume's ciphertext.

pub mod nugget;
pub mod writer;
