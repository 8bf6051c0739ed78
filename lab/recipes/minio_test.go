package recipes

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"net/http"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func newMinioClient(endpoint string, options minio.Options) (*minio.Client, error) {
	base, err := minio.DefaultTransport(options.Secure)
	if err != nil {
		return nil, err
	}
	options.Transport = idem.NewTransport(idem.NoKeys(), idem.WithBase(base))
	options.MaxRetries = 1
	return minio.New(endpoint, &options)
}

func newTestS3Client(t *testing.T, h http.Handler, secret string) *minio.Client {
	client, err := newMinioClient(startServer(t, h).Listener.Addr().String(), minio.Options{
		Creds:  credentials.NewStaticV4("shop", secret, ""),
		Region: "us-east-1",
	})
	require.NoError(t, err)
	return client
}

func generateRandomBytes(n int) []byte {
	b := make([]byte, n)
	rand.Read(b)
	return b
}

func uploadObject(ctx context.Context, client *minio.Client, object []byte) error {
	_, err := client.PutObject(ctx, "bucket", "object", bytes.NewReader(object), int64(len(object)), minio.PutObjectOptions{})
	return err
}

func TestMinioUploadIsRetried(t *testing.T) {
	var s3 fakeS3
	faults := idemtest.Script(idemtest.Status(http.StatusServiceUnavailable), idemtest.LoseRequest())
	object := generateRandomBytes(256 << 10)

	require.NoError(t, uploadObject(t.Context(), newTestS3Client(t, faults.Handler(&s3), s3Secret), object))

	assert.True(t, bytes.Equal(object, s3.storedObject()))
	assert.Equal(t, 3, faults.Requests())
}

func TestMinioUploadOverTheBodyLimitIsSentOnce(t *testing.T) {
	faults := idemtest.Script(idemtest.Status(http.StatusServiceUnavailable))

	err := uploadObject(t.Context(), newTestS3Client(t, faults.Handler(new(fakeS3)), s3Secret), generateRandomBytes(2<<20))

	assert.Equal(t, http.StatusServiceUnavailable, minio.ToErrorResponse(err).StatusCode)
	assert.Equal(t, 1, faults.Requests())
}

func TestMinioUploadUnderARaisedLimitIsRetried(t *testing.T) {
	var s3 fakeS3
	client := newTestS3Client(t, idemtest.Script(idemtest.Status(http.StatusServiceUnavailable)).Handler(&s3), s3Secret)
	object := generateRandomBytes(2 << 20)

	require.NoError(t, uploadObject(idem.NewContext(t.Context(), idem.WithBodyLimit(4<<20)), client, object))

	assert.True(t, bytes.Equal(object, s3.storedObject()))
}

// The 403 arrives while the request body is being read. minio-go's signer panics if Close is
// concurrent with Read, so the test repeats the upload to expose that race.
func TestMinioRejectedUpload(t *testing.T) {
	const uploadCount = 100
	var s3 fakeS3
	faults := idemtest.Script()
	client, object := newTestS3Client(t, faults.Handler(&s3), "wrong"), generateRandomBytes(8<<20)

	for range uploadCount {
		err := uploadObject(t.Context(), client, object)
		require.Equal(t, minio.SignatureDoesNotMatch, minio.ToErrorResponse(err).Code, "%v", err)
	}

	assert.Equal(t, uploadCount, faults.Requests())
	assert.Empty(t, s3.storedObject())
}

// minio-go signs its Range header, so a resume request with a different Range is rejected.
func TestMinioTruncatedDownloadIsResumed(t *testing.T) {
	object := generateRandomBytes(1 << 20)
	for name, offset := range map[string]int{"full object": 0, "signed range": 1000} {
		t.Run(name, func(t *testing.T) {
			client := newTestS3Client(t, idemtest.Script(idemtest.CutBody(300<<10)).Handler(&fakeS3{object: object}), s3Secret)
			var options minio.GetObjectOptions
			if offset > 0 {
				require.NoError(t, options.SetRange(int64(offset), int64(len(object)-1)))
			}
			body, _, _, err := minio.Core{Client: client}.GetObject(t.Context(), "bucket", "object", options)
			require.NoError(t, err)
			defer body.Close()

			actual, err := io.ReadAll(body)

			require.NoError(t, err)
			assert.True(t, bytes.Equal(object[offset:], actual))
		})
	}
}
