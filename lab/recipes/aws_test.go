package recipes

import (
	"context"
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/smithy-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// awsErrorCodePattern captures the error code in a JSON or an XML response body.
var awsErrorCodePattern = regexp.MustCompile(`(?:"__type"\s*:\s*"(?:[^"]*#)?|<Code>)(\w+)`)

// retryAWSThrottling retries the throttling errors that AWS sends with status 400.
func retryAWSThrottling(a idem.Attempt) (idem.Decision, error) {
	if a.Err != nil || a.Response.StatusCode != http.StatusBadRequest {
		return idem.NoOpinion, nil
	}
	body, _ := io.ReadAll(io.LimitReader(a.Response.Body, 4<<10))
	match := awsErrorCodePattern.FindSubmatch(body)
	if match == nil {
		return idem.NoOpinion, nil
	}
	code := string(match[1])
	// The SDK also lists an error which says that an earlier request with this token is still running.
	if _, isThrottled := retry.DefaultThrottleErrorCodes[code]; isThrottled && code != "TransactionInProgressException" {
		return idem.RetryNotApplied, nil
	}
	return idem.NoOpinion, nil
}

func useIdem(options *sqs.Options) {
	httpClient := idem.NewClient(idem.NoKeys(), idem.WithRetryRule(retryAWSThrottling))
	httpClient.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	options.HTTPClient, options.Retryer = httpClient, aws.NopRetryer{}
}

// newSQSClient returns a client of a server that handler implements. It loads no shared configuration.
func newSQSClient(t *testing.T, handler http.Handler, configure ...func(*sqs.Options)) *sqs.Client {
	return sqs.New(sqs.Options{
		Region:       "us-east-1",
		BaseEndpoint: new(startServer(t, handler).URL),
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: "test", SecretAccessKey: "test"}, nil
		}),
		DisableMessageChecksumValidation: true,
	}, configure...)
}

// rejectFirstRequest responds to the first request with status 400 and body, and passes the rest to next.
func rejectFirstRequest(body string, next http.Handler) http.Handler {
	counter := idemtest.Script()
	return counter.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if counter.Requests() > 1 {
			next.ServeHTTP(w, r)
			return
		}
		http.Error(w, body, http.StatusBadRequest)
	}))
}

func newSQSMessage() *sqs.SendMessageInput {
	return &sqs.SendMessageInput{QueueUrl: new("https://sqs.example.com/1/orders"), MessageBody: new("order-1")}
}

var messageSent = newJSONHandler(`{"MessageId": "m-1"}`)

func TestAWSThrottlingIsRetried(t *testing.T) {
	for _, body := range []string{
		`{"__type": "ThrottlingException"}`,
		`{"__type":"com.amazonaws.sqs#RequestThrottled"}`,
		`<ErrorResponse><Error><Code>Throttling</Code></Error></ErrorResponse>`,
	} {
		api := idemtest.NewAPI(messageSent)

		_, err := newSQSClient(t, rejectFirstRequest(body, api), useIdem).SendMessage(t.Context(), newSQSMessage())

		require.NoError(t, err, body)
		assert.Equal(t, 1, api.Effects())
	}
}

func TestAWSOtherClientErrorsReachTheSDK(t *testing.T) {
	for _, code := range []string{"InvalidMessageContents", "TransactionInProgressException"} {
		handler := rejectFirstRequest(`{"message": "not a ThrottlingException", "__type": "`+code+`"}`, messageSent)

		_, err := newSQSClient(t, handler, useIdem).SendMessage(t.Context(), newSQSMessage())

		var apiErr smithy.APIError
		require.ErrorAs(t, err, &apiErr)
		assert.Equal(t, code, apiErr.ErrorCode())
	}
}

func TestAWSServerErrorIsRetriedOnlyWithoutDuplicate(t *testing.T) {
	serverError := idemtest.StatusAfterEffect(http.StatusInternalServerError)

	t.Run("the SDK's retryer enqueues a message twice", func(t *testing.T) {
		api := idemtest.NewAPI(messageSent)
		client := newSQSClient(t, idemtest.Script(serverError).Handler(api), func(options *sqs.Options) {
			options.Retryer = retry.AddWithMaxBackoffDelay(retry.NewStandard(), 1)
		})

		_, err := client.SendMessage(t.Context(), newSQSMessage())

		require.NoError(t, err)
		assert.Equal(t, 2, api.Effects())
	})
	t.Run("idem reports it as unknown", func(t *testing.T) {
		var report idem.Report
		ctx := idem.NewContext(t.Context(), idem.WithDone(func(r idem.Report) { report = r }))

		_, err := newSQSClient(t, idemtest.Script(serverError).Handler(messageSent), useIdem).SendMessage(ctx, newSQSMessage())

		require.Error(t, err)
		assert.Equal(t, idem.Report{Attempts: 1, Outcome: idem.Unknown}, summarizeReport(report))
	})
	t.Run("idem resends a message that has a deduplication ID", func(t *testing.T) {
		var signatures headerLog
		client := newSQSClient(t, signatures.record("Authorization", idemtest.Script(serverError, idemtest.LoseReply()).Handler(messageSent)), useIdem)
		message := newSQSMessage()
		message.MessageGroupId, message.MessageDeduplicationId = new("orders"), new("order-1")

		output, err := client.SendMessage(idem.NewContext(t.Context(), idem.WithSafeToRepeat(), shortBackoff), message)

		require.NoError(t, err)
		assert.Equal(t, "m-1", *output.MessageId)
		sent := signatures.snapshot()
		assert.Contains(t, sent[0], "Signature=")
		assert.Equal(t, []string{sent[0], sent[0], sent[0]}, sent)
	})
}

func TestAWSReadIsRetriedAndResumed(t *testing.T) {
	faults := idemtest.Script(idemtest.Status(http.StatusInternalServerError), idemtest.CutBody(5))
	client := newSQSClient(t, faults.Handler(newJSONHandler(`{"QueueUrls": ["orders"]}`)), useIdem)

	output, err := client.ListQueues(idem.NewContext(t.Context(), idem.WithReadOnly(), shortBackoff), &sqs.ListQueuesInput{})

	require.NoError(t, err)
	assert.Equal(t, []string{"orders"}, output.QueueUrls)
	assert.Equal(t, 3, faults.Requests())
}

// An http.Client would forward X-Amz-Security-Token to the other host.
func TestAWSRedirectIsNotFollowed(t *testing.T) {
	counter := idemtest.Script()
	other := startServer(t, counter.Handler(messageSent))

	_, err := newSQSClient(t, http.RedirectHandler(other.URL, http.StatusFound), useIdem).SendMessage(t.Context(), newSQSMessage())

	require.Error(t, err)
	assert.Zero(t, counter.Requests())
}
