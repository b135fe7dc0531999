//! The Merkle tree. Chunks, inner nodes and the length are hashed in separate domains, so that a
//! digest of one kind never equals a digest of another.

use std::sync::LazyLock;

use rs_merkle::MerkleTree;

pub const CHUNK_SIZE: u64 = 1 << 20;

pub type Digest = [u8; 32];

/// A node's index within its level, and its digest.
pub type Node = (u64, Digest);

/// `rs_merkle` stores every node, so the tree is built from subtrees of this many leaves. It
/// promotes a node without a sibling unchanged, so any power of two gives the same root.
const SUBTREE_WIDTH: u64 = 64;

pub static ZERO_CHUNK_DIGEST: LazyLock<Digest> =
    LazyLock::new(|| hash_chunk(&vec![0; CHUNK_SIZE as usize]));

/// Hashes `chunk`, which has `CHUNK_SIZE` bytes. A file's last chunk is padded with zeros.
pub fn hash_chunk(chunk: &[u8]) -> Digest {
    blake3::derive_key("sluicebox fingerprint 1 chunk", chunk)
}

fn hash_length(length: u64) -> Digest {
    blake3::derive_key("sluicebox fingerprint 1 length", &length.to_le_bytes())
}

#[derive(Clone)]
struct NodeHasher;

impl rs_merkle::Hasher for NodeHasher {
    type Hash = Digest;

    fn hash(children: &[u8]) -> Digest {
        blake3::derive_key("sluicebox fingerprint 1 node", children)
    }
}

/// `leaves` must be sorted and within `length`. A chunk without a leaf counts as zeros.
pub fn compute_root(leaves: &[Node], length: u64) -> Digest {
    let mut level = [leaves, &[(length.div_ceil(CHUNK_SIZE), hash_length(length))]].concat();
    let mut zero_digest = *ZERO_CHUNK_DIGEST;
    // The last node of each level covers the length leaf, so it is always present.
    while let Some(&(last @ 1.., _)) = level.last() {
        let subtree = |nodes: &[Node]| {
            let index = nodes[0].0 / SUBTREE_WIDTH;
            let mut digests =
                vec![zero_digest; SUBTREE_WIDTH.min(last + 1 - index * SUBTREE_WIDTH) as usize];
            nodes.iter().for_each(|&(position, digest)| {
                digests[(position % SUBTREE_WIDTH) as usize] = digest
            });
            (index, compute_subtree_root(&digests))
        };
        level = level
            .chunk_by(|a, b| a.0 / SUBTREE_WIDTH == b.0 / SUBTREE_WIDTH)
            .map(subtree)
            .collect();
        zero_digest = compute_subtree_root(&[zero_digest; SUBTREE_WIDTH as usize]);
    }
    level[0].1
}

fn compute_subtree_root(nodes: &[Digest]) -> Digest {
    MerkleTree::<NodeHasher>::from_leaves(nodes).root().expect("a subtree has a node")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::build_proptest_config() })]

        #[test]
        fn omitting_zero_chunks_gives_the_root_of_the_dense_tree(
            chunks in prop_oneof![0..3_u64, 62..66_u64, 4094..4098_u64, 0..9000_u64],
            digests_by_index in prop::collection::btree_map(0..9000_u64, any::<Digest>(), 0..200),
        ) {
            let leaves: Vec<Node> = digests_by_index.into_iter().filter(|(position, _)| *position < chunks).collect();
            let mut digests = vec![*ZERO_CHUNK_DIGEST; chunks as usize];
            leaves.iter().for_each(|&(position, digest)| digests[position as usize] = digest);
            digests.push(hash_length(chunks * CHUNK_SIZE));
            prop_assert_eq!(compute_root(&leaves, chunks * CHUNK_SIZE), compute_subtree_root(&digests));
        }
    }
}
