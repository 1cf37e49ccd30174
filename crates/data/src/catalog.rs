//! The published data sets: their files, digests and homes.

use hpurun_core::Dataset;

use crate::idx::Kind;

#[derive(Clone, Copy)]
pub(crate) struct File {
    pub name: &'static str,
    pub kind: Kind,
}

pub(crate) const FILES: [File; 4] = [
    File { name: "train-images-idx3-ubyte", kind: Kind::Images },
    File { name: "train-labels-idx1-ubyte", kind: Kind::Labels },
    File { name: "t10k-images-idx3-ubyte", kind: Kind::Images },
    File { name: "t10k-labels-idx1-ubyte", kind: Kind::Labels },
];

/// An excerpt of MNIST, credited in `sample/README.md`.
pub(crate) static SAMPLE: [&[u8]; 4] = [
    include_bytes!("../sample/train-images-idx3-ubyte.gz"),
    include_bytes!("../sample/train-labels-idx1-ubyte.gz"),
    include_bytes!("../sample/t10k-images-idx3-ubyte.gz"),
    include_bytes!("../sample/t10k-labels-idx1-ubyte.gz"),
];

pub(crate) struct Published<'a> {
    pub mirror: &'a str,
    /// Of the unpacked files, since mirrors compress them differently.
    pub sha256: [&'a str; 4],
}

pub(crate) fn published(dataset: Dataset) -> Option<&'static Published<'static>> {
    match dataset {
        Dataset::Mnist => Some(&Published {
            mirror: "https://ossci-datasets.s3.amazonaws.com/mnist/",
            sha256: [
                "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
                "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
                "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
                "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
            ],
        }),
        Dataset::FashionMnist => Some(&Published {
            mirror: "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
            sha256: [
                "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
                "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
                "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
                "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
            ],
        }),
        Dataset::Sample => None,
    }
}
