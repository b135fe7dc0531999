//! The properties of every cipher in the registry, tested through the `Cipher` trait.

use std::time::Duration;

use sluicebox_cipher::{CipherId, Key, Keystreams, MAX_EXPANSION, Message, Tag};

const KEY: Key = *b"thirty-two bytes of a test's key";
const FLAKE_SIZE: usize = 4096;
/// Lengths around the block sizes of the ciphers and of their SIMD code.
const LENGTHS: [usize; 12] =
    [0, 1, 15, 16, 17, 63, 64, 65, 513, FLAKE_SIZE - 1, FLAKE_SIZE, 3 * FLAKE_SIZE + 5];

/// A message that owns its bytes.
#[derive(Clone, Debug, PartialEq)]
struct OwnedMessage {
    count: u32,
    address: u64,
    text: Vec<u8>,
    expansion: Vec<u8>,
    tag: Tag,
}

impl OwnedMessage {
    /// All bytes of `count` and `address` differ, so the digests also fix their byte order.
    fn new(serial: u32, length: usize) -> Self {
        Self {
            count: 0x0403_0201 + serial,
            address: 0x1817_1615_1413_1211 + u64::from(serial),
            text: (serial..).take(length).map(|index| (index % 251 + 1) as u8).collect(),
            expansion: Vec::new(),
            tag: Tag::default(),
        }
    }

    fn as_message(&mut self) -> Message<'_> {
        Message {
            count: self.count,
            address: self.address,
            text: &mut self.text,
            expansion: &mut self.expansion,
            tag: self.tag,
        }
    }
}

fn create_flakes(number: u32) -> Vec<OwnedMessage> {
    (0..number).map(|serial| OwnedMessage::new(serial, FLAKE_SIZE)).collect()
}

fn create_messages_of_every_length(id: CipherId) -> Vec<OwnedMessage> {
    let accepts_any_length = [CipherId::CHACHA20_POLY1305, CipherId::AEGIS_256X].contains(&id);
    let lengths = LENGTHS
        .into_iter()
        .filter(|length| accepts_any_length || (16..=FLAKE_SIZE).contains(length));
    (0..).zip(lengths).map(|(serial, length)| OwnedMessage::new(serial, length)).collect()
}

fn seal(id: CipherId, plain: &[OwnedMessage]) -> Vec<OwnedMessage> {
    seal_with(id, plain, |batch| id.cipher().seal(&KEY, batch))
}

fn seal_with(
    id: CipherId,
    plain: &[OwnedMessage],
    seal: impl FnOnce(&mut [Message<'_>]),
) -> Vec<OwnedMessage> {
    let mut sealed = plain.to_vec();
    // Nonzero, so that the digest detects a byte that sealing does not write.
    sealed.iter_mut().for_each(|message| message.expansion = vec![0xee; id.expansion()]);
    let mut batch: Vec<_> = sealed.iter_mut().map(OwnedMessage::as_message).collect();
    seal(&mut batch);
    let tags: Vec<_> = batch.iter().map(|message| message.tag).collect();
    sealed.into_iter().zip(tags).map(|(message, tag)| OwnedMessage { tag, ..message }).collect()
}

/// Returns the indices that failed authentication, and all texts.
fn open(id: CipherId, key: &Key, mut sealed: Vec<OwnedMessage>) -> (Vec<usize>, Vec<Vec<u8>>) {
    let mut batch: Vec<_> = sealed.iter_mut().map(OwnedMessage::as_message).collect();
    (id.cipher().open(key, &mut batch), into_texts(sealed))
}

fn into_texts(messages: Vec<OwnedMessage>) -> Vec<Vec<u8>> {
    messages.into_iter().map(|message| message.text).collect()
}

fn flip_bit(bytes: &mut [u8], bit: usize) {
    bytes[bit / 8] ^= 1 << (bit % 8);
}

/// For each of `bits`, tampers with a sealed flake, and asserts that it is rejected and zeroed.
fn assert_tampering_rejected(
    id: CipherId,
    bits: impl Iterator<Item = usize>,
    tamper: impl Fn(&mut OwnedMessage, &mut Key, usize),
) {
    let sealed = seal(id, &create_flakes(1));
    for bit in bits {
        let (mut forged, mut key) = (sealed.clone(), KEY);
        tamper(&mut forged[0], &mut key, bit);
        assert!(open(id, &key, forged) == (vec![0], vec![vec![0; FLAKE_SIZE]]), "{id}, bit {bit}");
    }
}

#[test]
fn seal_and_open_round_trip() {
    for id in CipherId::all() {
        let plain = create_messages_of_every_length(id);
        assert!(open(id, &KEY, seal(id, &plain)) == (vec![], into_texts(plain)), "{id}");
    }
}

#[test]
fn a_batch_gives_the_same_result_as_single_messages() {
    for id in CipherId::all() {
        let plain = create_flakes(9);
        for (plain, sealed) in plain.chunks(1).zip(seal(id, &plain).chunks(1)) {
            assert!(seal(id, plain) == sealed, "{id}");
            assert!(
                open(id, &KEY, sealed.to_vec()) == (vec![], into_texts(plain.to_vec())),
                "{id}"
            );
        }
    }
}

#[test]
fn precomputed_keystream_changes_no_result_even_for_another_key_or_count() {
    let plain =
        [create_flakes(3), vec![OwnedMessage::new(3, 64), OwnedMessage::new(4, FLAKE_SIZE)]]
            .concat();
    let first = plain[0].count;
    for id in CipherId::all() {
        let (cipher, sealed) = (id.cipher(), seal(id, &plain));
        for (key, first) in [(KEY, first), (KEY, first + 1), ([0; 32], first)] {
            let prepared = || {
                let mut precomputed = Keystreams::default();
                cipher.precompute_keystream(&key, &mut (first..first + 4), &mut precomputed);
                assert_eq!(
                    precomputed.flakes(),
                    if id.supports_precomputation() { 4 } else { 0 },
                    "{id}"
                );
                precomputed
            };
            let mut precomputed = prepared();
            let again = seal_with(id, &plain, |batch| {
                cipher.seal_precomputed(&KEY, batch, &mut precomputed)
            });
            assert!(again == sealed && precomputed.flakes() == 0, "{id}");

            let (mut opened, mut expected) = (sealed.clone(), into_texts(plain.clone()));
            opened[1].text[9] ^= 1;
            expected[1].fill(0);
            let mut batch: Vec<_> = opened.iter_mut().map(OwnedMessage::as_message).collect();
            assert_eq!(cipher.open_precomputed(&KEY, &mut batch, &mut prepared()), [1], "{id}");
            assert!(into_texts(opened) == expected, "{id}");
        }
    }
}

#[test]
fn no_block_of_ciphertext_repeats_within_a_message_or_under_another_count() {
    for id in CipherId::all() {
        let counts = [0].into_iter().chain((0..32).map(|bit| 1 << bit));
        let zeros = OwnedMessage { text: vec![0; FLAKE_SIZE], ..OwnedMessage::new(0, 0) };
        let plain: Vec<_> = counts.map(|count| OwnedMessage { count, ..zeros.clone() }).collect();
        let ciphertext = into_texts(seal(id, &plain)).concat();
        let blocks: std::collections::HashSet<_> = ciphertext.chunks(16).collect();
        assert_eq!(blocks.len(), ciphertext.len() / 16, "{id}");
    }
}

#[test]
fn a_flipped_bit_of_the_text_is_rejected() {
    for id in CipherId::all() {
        // An odd step reaches every 16-byte block, at every position in turn.
        let bits = (0..8 * FLAKE_SIZE).step_by(127).chain([8 * FLAKE_SIZE - 1]);
        assert_tampering_rejected(id, bits, |message, _, bit| flip_bit(&mut message.text, bit));
    }
}

#[test]
fn a_flipped_bit_of_the_tag_is_rejected() {
    for id in CipherId::all() {
        assert_tampering_rejected(id, 0..128, |message, _, bit| flip_bit(&mut message.tag, bit));
    }
}

#[test]
fn a_flipped_bit_of_the_expansion_is_rejected() {
    for id in CipherId::all() {
        let bits = 0..8 * id.expansion();
        assert_tampering_rejected(id, bits, |message, _, bit| {
            flip_bit(&mut message.expansion, bit)
        });
    }
}

#[test]
fn a_text_or_an_expansion_of_another_length_is_rejected_without_a_panic() {
    for id in CipherId::all() {
        let sealed = seal(id, &create_flakes(1));
        let texts = LENGTHS.into_iter().chain([FLAKE_SIZE + 1]).map(|text| (text, id.expansion()));
        let expansions = (0..=MAX_EXPANSION + 1).map(|expansion| (FLAKE_SIZE, expansion));
        for lengths in texts.chain(expansions).filter(|&both| both != (FLAKE_SIZE, id.expansion()))
        {
            let mut forged = sealed.clone();
            forged[0].text.resize(lengths.0, 0);
            forged[0].expansion.resize(lengths.1, 0);
            let rejected = (vec![0], vec![vec![0; lengths.0]]);
            assert!(open(id, &KEY, forged) == rejected, "{id}, {lengths:?}");
        }
    }
}

#[test]
#[should_panic = "hashes for one flake"]
fn a_cipher_with_expansion_panics_on_a_text_longer_than_a_flake() {
    seal("freestyle-fast".parse().unwrap(), &[OwnedMessage::new(0, FLAKE_SIZE + 1)]);
}

#[test]
fn a_flipped_bit_of_the_count_is_rejected() {
    for id in CipherId::all() {
        assert_tampering_rejected(id, 0..32, |message, _, bit| message.count ^= 1 << bit);
    }
}

#[test]
fn a_flipped_bit_of_the_address_is_rejected() {
    for id in CipherId::all() {
        assert_tampering_rejected(id, 0..64, |message, _, bit| message.address ^= 1 << bit);
    }
}

#[test]
fn a_flipped_bit_of_the_key_is_rejected() {
    for id in CipherId::all() {
        assert_tampering_rejected(id, 0..256, |_, key, bit| flip_bit(key, bit));
    }
}

#[test]
fn only_the_forged_messages_of_a_batch_fail() {
    for id in CipherId::all() {
        let plain = create_flakes(6);
        let (mut sealed, mut expected) = (seal(id, &plain), into_texts(plain));
        let forged = vec![0, 3, 5];
        for &position in &forged {
            flip_bit(&mut sealed[position].text, 1000);
            expected[position].fill(0);
        }
        assert!(open(id, &KEY, sealed) == (forged, expected), "{id}");
    }
}

/// The cipher numbers and output digests that existing images depend on. Never change a line.
const ON_DISK: &str = "\
1 chacha20-poly1305 d7e82edd92c09afbc142e0d8cda3bfd5
2 aegis-256x 84810186a7c5447b17895d8e810d999a
3 chacha8 0c4e5b34ae6be0831a361dd062bbc372
4 chacha12 4c46bc0716902ca44167bf2ffc010622
5 salsa8 80662161d1b641818548502f808f7edf
6 salsa12 f2d6b7175184c9450bf4cd8249a8327f
7 salsa20 9de7729f9ea0fd3855aa09aef72e7e7a
8 hc-128 aacc51a87c73c06cc68032dfaef58bf6
9 hc-256 62887136cfaddc2b9c1e669de5f1f037
10 rabbit f01918f943e10e5aa13c496c8ed2e67e
11 sosemanuk 05d5b4b8b6f37aaa920f6d991f700b3a
12 aes-256-ctr dfacf2572de70cf5713ad9de81b2ac0c
13 aes-256-xts 47d204eb6264a9d53ab7c5c4b99cb916
14 aes-256-gcm 5cf25e3cdbf5e8316114df217adf80c8
15 freestyle-fast 38a185673cb880a25e9ce6a88a1322fb
16 freestyle-balanced dbc7b0eee2397dc5991f94b49ae9fab8
17 freestyle-secure 2c59da894e58f66974ce92c19fc96b32
";

#[test]
fn cipher_numbers_and_output_match_existing_images() {
    let line = |id: CipherId| {
        let mut digest = blake3::Hasher::new();
        for message in seal(id, &create_messages_of_every_length(id)) {
            digest.update(&message.text).update(&message.expansion).update(&message.tag);
        }
        format!("{} {id} {}\n", id.number(), &digest.finalize().to_hex()[..32])
    };
    assert_eq!(CipherId::all().map(line).collect::<String>(), ON_DISK);
}

#[test]
fn a_cipher_is_found_by_its_number_and_by_its_name_in_any_case() {
    for id in CipherId::all() {
        assert_eq!(CipherId::from_number(id.number()), Some(id));
        assert_eq!(id.name().to_uppercase().parse::<CipherId>().unwrap(), id);
    }
    assert_eq!(CipherId::from_number(0), None);
    assert_eq!(" Auto\r\n".parse::<CipherId>().unwrap(), CipherId::auto());
}

#[test]
fn an_unknown_name_is_rejected_with_the_choices() {
    let error = "rot13".parse::<CipherId>().unwrap_err().to_string();
    assert!(error.contains("\"rot13\""), "{error}");
    assert!(CipherId::all().all(|id| error.contains(id.name())), "{error}");
}

#[test]
fn the_manual_lists_each_cipher_as_the_registry_does() {
    let manual = include_str!("../../../docs/reference/ciphers.md");
    for id in CipherId::all() {
        let scores = id.scores();
        let row = format!(
            "| {} | `{id}` | {} | {} | {} | {} | {} | {} |",
            id.number(),
            id.class(),
            id.key_bits(),
            scores.relative_rounds,
            scores.output_randomization,
            scores.no_expansion,
            id.expansion(),
        );
        assert!(manual.contains(&row), "{row}");
    }
}

#[test]
fn even_the_shortest_measurement_covers_some_create_flakes() {
    for id in CipherId::all() {
        assert!(id.measure(Duration::ZERO).bytes >= FLAKE_SIZE as u64, "{id}");
    }
}

#[test]
fn the_speed_ranking_matches_the_manual() {
    let manual = include_str!("../../../docs/reference/ciphers.md");
    let table = manual.split("\n## ").find(|section| section.starts_with("Speed")).unwrap();
    let names = table.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    let ciphers: Vec<CipherId> = names.map(|name| name.parse().unwrap()).collect();
    assert_eq!(ciphers.len(), CipherId::all().count());
    assert!(ciphers.is_sorted_by(|earlier, later| earlier.is_faster_than(*later)));
}
