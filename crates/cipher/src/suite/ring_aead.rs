//! The AEADs that ring provides. Its assembly is picked at run time, so it needs no build flags.

use std::marker::PhantomData;

use ring::aead::{Aad, LessSafeKey, Nonce, UnboundKey};

use crate::aead::Aead;
use crate::{Key, Tag};

pub trait Algorithm {
    const RING: &ring::aead::Algorithm;
}

/// "Less safe" is ring's name for a key whose caller chooses the nonces.
pub struct RingAead<A>(LessSafeKey, PhantomData<A>);

impl<A: Algorithm> Aead for RingAead<A> {
    type Nonce = [u8; 12];

    fn new(key: &Key) -> Self {
        let key = UnboundKey::new(A::RING, key).expect("the algorithm takes a 256-bit key");
        Self(LessSafeKey::new(key), PhantomData)
    }

    fn encrypt(&self, nonce: &Self::Nonce, associated_data: &[u8], text: &mut [u8]) -> Tag {
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let tag = (self.0.seal_in_place_separate_tag(nonce, Aad::from(associated_data), text))
            .expect("a message is far shorter than the 64 GiB that one nonce covers");
        tag.as_ref().try_into().expect("the algorithm has a 128-bit tag")
    }

    fn decrypt(
        &self,
        nonce: &Self::Nonce,
        associated_data: &[u8],
        text: &mut [u8],
        tag: &Tag,
    ) -> bool {
        let (nonce, associated_data) =
            (Nonce::assume_unique_for_key(*nonce), Aad::from(associated_data));
        self.0.open_in_place_separate_tag(nonce, associated_data, (*tag).into(), text, 0..).is_ok()
    }
}
