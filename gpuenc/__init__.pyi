from . import functional as functional
from .classifiers.kernel_svc import KernelSVC as KernelSVC
from .classifiers.linear_svc import LinearSVC as LinearSVC
from .codebooks.dictionary import DictionaryLearning as DictionaryLearning
from .codebooks.kmeans import KMeans as KMeans
from .codebooks.mixture import GaussianMixture as GaussianMixture
from .codebooks.pca import PCA as PCA
from .descriptors import Descriptors as Descriptors
from .encoders.bag_of_words import BagOfWords as BagOfWords
from .encoders.fisher import FisherVector as FisherVector
from .encoders.kdn import KDNFisherVector as KDNFisherVector
from .encoders.llc import LLC as LLC
from .encoders.local_fisher import LocalGaussians as LocalGaussians
from .encoders.local_fisher import SparseFisherVector as SparseFisherVector
from .encoders.sparse import SparseCoding as SparseCoding
from .encoders.vlad import VLAD as VLAD
from .features.fused import FusedFeatures as FusedFeatures
from .features.hog import DenseHOG as DenseHOG
from .features.kornia_sift import KorniaSIFT as KorniaSIFT
from .features.sift import DenseSIFT as DenseSIFT
from .io.images import read_image as read_image
from .io.models import load as load
from .io.models import save as save
from .io.vectors import read_vectors as read_vectors
from .kernels.backends import use_backend as use_backend
from .pipeline import ImageEncoder as ImageEncoder

__version__: str
