package recipes

import (
	"context"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twitchtv/twirp"
	"github.com/twitchtv/twirp/example"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
	"github.com/idemhttp/idem/keys"
)

func newHaberdasher(baseURL string, contract keys.Contract) example.Haberdasher {
	return example.NewHaberdasherProtobufClient(baseURL, idem.NewClient(contract))
}

// A fakeHaberdasher implements Twirp's example service. If errorCode is set, MakeHat applies its
// effect and then returns that error.
type fakeHaberdasher struct {
	errorCode twirp.ErrorCode
	hatCount  atomic.Int64
}

func (h *fakeHaberdasher) MakeHat(_ context.Context, size *example.Size) (*example.Hat, error) {
	h.hatCount.Add(1)
	if h.errorCode != twirp.NoError {
		return nil, twirp.NewError(h.errorCode, "failed after the effect")
	}
	return &example.Hat{Size: size.GetInches()}, nil
}

func TestTwirpIsRetriedAfterLostAndTruncatedResponses(t *testing.T) {
	var h fakeHaberdasher
	faults := idemtest.Script(idemtest.LoseReply(), idemtest.StatusAfterEffect(http.StatusRequestTimeout), idemtest.CutBody(1))
	url := startServer(t, faults.Handler(idemtest.NewAPI(example.NewHaberdasherServer(&h)))).URL

	hat, err := newHaberdasher(url, idem.KeysHonoredBy(url)).MakeHat(t.Context(), &example.Size{Inches: 7})

	require.NoError(t, err)
	assert.EqualValues(t, 7, hat.GetSize())
	assert.Equal(t, 4, faults.Requests())
	assert.EqualValues(t, 1, h.hatCount.Load())
}

// Twirp maps both codes to 408, which normally means that the request was not read.
func TestTwirpTimeoutAfterEffectIsUnknown(t *testing.T) {
	for _, code := range []twirp.ErrorCode{twirp.DeadlineExceeded, twirp.Canceled} {
		t.Run(string(code), func(t *testing.T) {
			t.Parallel()
			h := fakeHaberdasher{errorCode: code}
			client := newHaberdasher(startServer(t, example.NewHaberdasherServer(&h)).URL, idem.NoKeys())
			var report idem.Report
			ctx := idem.NewContext(t.Context(), idem.WithDone(func(r idem.Report) { report = r }))

			_, err := client.MakeHat(ctx, &example.Size{Inches: 7})

			var twirpErr twirp.Error
			require.ErrorAs(t, err, &twirpErr)
			assert.Equal(t, code, twirpErr.Code())
			assert.Equal(t, http.StatusRequestTimeout, report.Status)
			assert.Equal(t, idem.Unknown, report.Outcome)
			assert.EqualValues(t, 1, h.hatCount.Load())
		})
	}
}

func TestTwirpNetworkErrorWrapsReport(t *testing.T) {
	var h fakeHaberdasher
	url := startServer(t, idemtest.Script(idemtest.LoseReply()).Handler(example.NewHaberdasherServer(&h))).URL

	_, err := newHaberdasher(url, idem.NoKeys()).MakeHat(t.Context(), &example.Size{Inches: 7})

	assert.Equal(t, idem.Report{Attempts: 1, Outcome: idem.Unknown}, summarizeReport(idem.Inspect(nil, err)))
	assert.EqualValues(t, 1, h.hatCount.Load())
}
